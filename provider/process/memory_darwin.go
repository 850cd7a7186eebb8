package process

func tmpfsPlaces(string) []string { return nil }

func forbidsPrograms(string) bool { return false }
