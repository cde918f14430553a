"""Graph dumps. A program or a plan is first converted to a `DumpGraph`, which each writer then renders."""
