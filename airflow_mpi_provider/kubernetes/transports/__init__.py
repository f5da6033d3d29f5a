"""How the lead reaches a job's other pods. Each controller names the transport that its pods allow."""
