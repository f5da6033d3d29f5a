"""An existing MPIJob, ChainerJob or MXJob as a spec, with parameters on top."""
