package keeper

// BootID tells this boot of the machine from every other.
func BootID() (string, error) { return bootID() }
