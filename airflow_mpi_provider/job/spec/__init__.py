"""What a job is: frozen values, validated after templating."""
