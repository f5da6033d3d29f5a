"""What looking into the ranks costs, and how well it names a rank that hangs or is slow."""
