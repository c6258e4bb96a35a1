"""What the replicas of an HTTP server share. It is loaded only for a policy with `http.state`."""
