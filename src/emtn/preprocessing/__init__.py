"""From a scan to the network's input: body, ROI, orientation, intensity and validation."""
