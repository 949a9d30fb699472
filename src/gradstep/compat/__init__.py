"""Everything that leans on torch's internals: private names, the compiler, DDP and FSDP."""
