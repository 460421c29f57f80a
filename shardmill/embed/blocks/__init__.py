"""int8 for x86 CPUs without VNNI: layers and attention as generated machine code."""
