"""The trusted process: it decides, asks the person, starts sandboxes and writes the audit log."""
