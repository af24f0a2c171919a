"""The entry point of Lockstep's Ray jobs. The Go package above defines its words."""
