"""What happens on the host between passes: drift, daemons that end, and HA transitions."""
