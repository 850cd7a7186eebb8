package process

import "errors"

func openCgroups(*hostRuntime) cgroups { return noCgroups{errors.New("macOS has no cgroups")} }
