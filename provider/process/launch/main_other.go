//go:build !linux

package launch

// Main is never called for a plan of this system, as none needs a launcher.
func Main([]string) int { return 2 }

// IsLauncher recognises a pod's launchers by their arguments. A process that imitates those only
// exposes its own children to that pod.
func IsLauncher(int, string) bool { return false }
