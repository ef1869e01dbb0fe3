"""LSF and OpenLava."""
