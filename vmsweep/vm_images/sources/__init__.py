"""Where images come from. Each source gives a manifest, and then single layers on demand."""
