//go:build linux

package job

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/vkubelet/vkubelet/provider/slurm/sandbox"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// scratch is a job's private folder on its compute node. The job holds a lock on it, so one
// that can be locked has been left by a job that was killed.
type scratch struct {
	path string
	// prefix begins the names of this user's folders from this host. If the parent is shared,
	// another host's lock may not show here.
	prefix string
	lock   *os.File
}

// newScratch makes one in the operator's folder, or else in the job's TMPDIR or /tmp.
func newScratch(configured string, a allocation) (s *scratch, err error) {
	// TMPDIR may name a folder that only the login node has.
	if info, err := os.Stat(a.TempDir); err != nil || !info.IsDir() || !filepath.IsAbs(a.TempDir) {
		a.TempDir = ""
	}
	parent := cmp.Or(configured, a.TempDir, "/tmp")
	if s, err = makeScratch(parent, fmt.Sprintf("%s%d_%s_", sandbox.ScratchPrefix, os.Getuid(), a.Host), a.JobID); err != nil {
		return nil, unsupported("this compute node has no room for the pod's files: %v. See VKUBELET_SLURM_SCRATCH_DIR", err)
	}
	return s, nil
}

func makeScratch(parent, prefix, jobID string) (*scratch, error) {
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	parent, err := filepath.EvalSymlinks(parent)
	if err != nil {
		return nil, err
	}
	// The folder is hidden from sweeps until it is locked.
	hidden, err := os.MkdirTemp(parent, "."+prefix+jobID+"_")
	if err != nil {
		return nil, err
	}
	s := &scratch{path: filepath.Join(parent, strings.TrimPrefix(filepath.Base(hidden), ".")), prefix: prefix}
	// On a file system with no locks, no sweep gets one either.
	s.lock, _ = lockOwnFolder(hidden)
	if err := os.Rename(hidden, s.path); err != nil {
		_ = os.Remove(hidden)
		return nil, err
	}
	return s, nil
}

// lockOwnFolder refuses a link, and a folder of another user's.
func lockOwnFolder(path string) (*os.File, error) {
	folder, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	info, err := folder.Stat()
	if err == nil && int(info.Sys().(*syscall.Stat_t).Uid) != os.Getuid() {
		err = os.ErrPermission
	}
	if err == nil {
		err = syscall.Flock(int(folder.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	}
	if err != nil {
		folder.Close()
		return nil, err
	}
	return folder, nil
}

func (s *scratch) remove(log *slog.Logger) {
	if err := supervisor.RemoveTree(s.path); err != nil {
		log.Warn("a scratch folder stays until a later job removes it", "path", s.path, "error", err)
	}
	s.lock.Close()
}

// sweep removes the folders that killed jobs have left beside this one.
func (s *scratch) sweep(log *slog.Logger) {
	parent, err := os.Open(filepath.Dir(s.path))
	if err != nil {
		return
	}
	defer parent.Close()
	// A busy node's /tmp may have more names than are worth holding at once.
	const batchSize = 256
	for {
		names, err := parent.Readdirnames(batchSize)
		if err != nil {
			return
		}
		for _, name := range names {
			left := scratch{path: filepath.Join(parent.Name(), name)}
			if !strings.HasPrefix(name, s.prefix) || left.path == s.path {
				continue
			}
			if left.lock, err = lockOwnFolder(left.path); err == nil {
				left.remove(log)
			}
		}
	}
}
