//go:build !linux

package launch

// Main fails, because only Linux has launchers.
func Main([]string) int { return 2 }

// IsLauncher is always false, because only Linux has launchers.
func IsLauncher(int, string) bool { return false }
