package process

import (
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// tmpfsPlaces lists the real paths of the tmpfs in which the agent can have a folder.
func tmpfsPlaces(runtimeDir string) []string {
	// A root agent's pods own their files, and could fill /run, which the host needs. They
	// can fill /dev/shm anyway. It also allows programs more often.
	candidates := []string{sharedMemoryDir, "/run"}
	if os.Geteuid() != 0 {
		candidates = []string{runtimeDir, lastingRuntimeDir(), sharedMemoryDir}
	}
	var places []string
	for _, candidate := range candidates {
		if dir, err := filepath.EvalSymlinks(candidate); err == nil && filepath.IsAbs(dir) && isSafeTmpfs(dir) {
			places = append(places, dir)
		}
	}
	return places
}

// lastingRuntimeDir is the user's runtime folder if logind keeps it after a logout. An agent
// that was not told of it belongs to no session, and so does not keep it alive.
func lastingRuntimeDir() string {
	self, err := user.Current()
	if err != nil {
		return ""
	}
	if _, err := os.Stat(filepath.Join("/var/lib/systemd/linger", self.Username)); err != nil {
		return ""
	}
	return filepath.Join("/run/user", self.Uid)
}

// isSafeTmpfs reports whether the agent can make a folder there that no other user can replace.
func isSafeTmpfs(dir string) bool {
	var system unix.Statfs_t
	info, err := os.Stat(dir)
	if err != nil || unix.Statfs(dir, &system) != nil || system.Type != unix.TMPFS_MAGIC {
		return false
	}
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	return (owner == 0 || owner == os.Geteuid()) && (info.Mode()&0o022 == 0 || info.Mode()&fs.ModeSticky != 0) &&
		unix.Access(dir, unix.W_OK|unix.X_OK) == nil
}

func forbidsPrograms(dir string) bool {
	var system unix.Statfs_t
	return unix.Statfs(dir, &system) == nil && system.Flags&unix.ST_NOEXEC != 0
}
