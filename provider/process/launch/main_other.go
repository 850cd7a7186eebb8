//go:build !linux

package launch

// Main is never called for a plan of this system, as none needs a launcher.
func Main([]string) int { return 2 }

// IsLauncher is false, as this system has none.
func IsLauncher(int, string) bool { return false }
