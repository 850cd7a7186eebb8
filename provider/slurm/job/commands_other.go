//go:build !linux

package job

import "github.com/vkubelet/vkubelet/provider"

// Commands is empty, as compute nodes run Linux.
func Commands() []provider.Command { return nil }
