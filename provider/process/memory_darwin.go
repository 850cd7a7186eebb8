package process

func tmpfsPlaces() []string { return nil }

func forbidsPrograms(string) bool { return false }
