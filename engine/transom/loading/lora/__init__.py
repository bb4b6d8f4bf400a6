"""PEFT's LoRA adapters."""
