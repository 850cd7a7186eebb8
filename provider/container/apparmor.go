//go:build linux

package container

import (
	"bufio"
	"bytes"
	"os"
	"strings"
)

// appArmor is the host's AppArmor. Its zero value is ready.
type appArmor struct{}

// has reports whether the kernel has the profile loaded.
func (*appArmor) has(profile string) bool {
	loaded, _ := os.ReadFile("/sys/kernel/security/apparmor/profiles") // absent without AppArmor
	for lines := bufio.NewScanner(bytes.NewReader(loaded)); lines.Scan(); {
		if strings.HasPrefix(lines.Text(), profile+" (") {
			return true
		}
	}
	return false
}
