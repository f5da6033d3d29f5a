"""The agent's use of the operating system: processes, files and sockets."""
