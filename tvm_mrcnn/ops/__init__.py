"""The operators, each written once as a TE compute with named stages. `schedules/` says how they run."""
