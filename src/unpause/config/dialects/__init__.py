"""Other launchers' styles of config. Each is a pure function from its resolved values to the native form."""
