"""One file for each subsystem. Every `Subject` defined in a file here takes part."""
