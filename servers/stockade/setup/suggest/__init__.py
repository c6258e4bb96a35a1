"""From refused calls in the audit log to the policy change that would allow them."""
