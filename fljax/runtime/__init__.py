"""Where work runs: devices, hosts, memory and dispatch. It knows nothing of federated learning."""
