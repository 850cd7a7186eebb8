package process

import (
	"errors"
	"os"
)

func shareByDefault(*os.File) error { return nil }

func tmpfsPlaces(string) []string { return nil }

func forbidsPrograms(string) bool { return false }

// removeIPC does nothing, as macOS lists System V objects only through a private interface.
func removeIPC(uint32, func(ipcObject) bool) error { return nil }

func openCgroups(*hostRuntime) cgroups { return noCgroups{errors.New("macOS has no cgroups")} }
