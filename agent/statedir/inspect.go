package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Inspection is what can be told of a directory without changing or locking it.
type Inspection struct {
	// Nearest is the directory or, until it is made, the closest folder above it.
	Nearest string
	// Exposed says that its mode lets others in further than Open would.
	Exposed bool
	// Format is 0 until an agent has opened it.
	Format  int
	AgentID string
	Tenant  Tenant
	Holder  Holder
}

// Holder is the process that has locked a directory.
type Holder struct {
	Running bool
	// PID is 0 where the system does not tell.
	PID int32
}

// Inspect returns the error that Open would, except ErrInUse, along with what
// it had found out by then.
func Inspect(path string, tenant Tenant) (Inspection, error) {
	found := Inspection{Nearest: path}
	info, err := os.Stat(path)
	for errors.Is(err, fs.ErrNotExist) && found.Nearest != filepath.Dir(found.Nearest) {
		found.Nearest = filepath.Dir(found.Nearest)
		info, err = os.Stat(found.Nearest)
	}
	if err != nil {
		return found, fmt.Errorf("%w; %w", err, chooseAnother)
	}
	if found.Nearest != path {
		return found, checkWritable(found.Nearest)
	}

	if err := checkOwned(info); err != nil {
		return found, err
	}
	found.Exposed = info.Mode().Perm()&^(privateMode|traverseBits) != 0
	if found.Holder, err = holderOf(filepath.Join(path, lockFile)); err != nil {
		return found, fmt.Errorf("cannot tell whether an agent holds it: %w", err)
	}
	if found.Format, err = readFormat(path); err != nil {
		return found, err
	}
	d := &Dir{path: path, tenant: tenant}
	err = d.readIdentity()
	found.AgentID, found.Tenant = d.identity.ID, d.identity.Tenant
	if err != nil {
		return found, err
	}
	return found, checkWritable(path)
}

func checkWritable(dir string) error {
	if err := unix.Access(dir, unix.W_OK|unix.X_OK); err != nil {
		return fmt.Errorf("cannot write in %s: %w; %w", dir, err, "make that writable, or "+chooseAnother)
	}
	return nil
}

// holderOf asks the kernel: trying the lock would make an agent that starts just then fail.
func holderOf(lock string) (Holder, error) {
	file, err := os.Open(lock)
	if errors.Is(err, fs.ErrNotExist) {
		return Holder{}, nil
	}
	if err != nil {
		return Holder{}, err
	}
	defer file.Close()
	if runtime.GOOS == "linux" {
		return listedHolder(file)
	}
	// Elsewhere, fcntl sees the locks of flock too.
	probe := unix.Flock_t{Type: unix.F_WRLCK}
	err = unix.FcntlFlock(file.Fd(), unix.F_GETLK, &probe)
	return Holder{Running: err == nil && probe.Type != unix.F_UNLCK}, err
}

// listedHolder reads lines such as "1: FLOCK ADVISORY WRITE 812 fe:00:1031 0 EOF".
func listedHolder(lock *os.File) (Holder, error) {
	info, err := lock.Stat()
	if err != nil {
		return Holder{}, err
	}
	table, err := os.ReadFile("/proc/locks")
	if err != nil {
		return Holder{}, err
	}
	inode := fmt.Sprintf(":%d", info.Sys().(*syscall.Stat_t).Ino)
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) < 6 || fields[1] != "FLOCK" || !strings.HasSuffix(fields[5], inode) {
			continue
		}
		// On btrfs and overlays the device listed is not that of stat, so look at the holder's files.
		// Only root can see an agent's, as it is not dumpable: for other users the inode must do.
		descriptors := filepath.Join("/proc", fields[4], "fd")
		open, err := os.ReadDir(descriptors)
		if errors.Is(err, fs.ErrPermission) || slices.ContainsFunc(open, func(entry fs.DirEntry) bool {
			held, err := os.Stat(filepath.Join(descriptors, entry.Name()))
			return err == nil && os.SameFile(info, held)
		}) {
			pid, err := strconv.ParseInt(fields[4], 10, 32)
			return Holder{Running: true, PID: int32(pid)}, err
		}
	}
	return Holder{}, nil
}
