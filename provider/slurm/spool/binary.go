package spool

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

const (
	binaryPrefix = "vkubelet-"
	// sourceFile remembers the last program that was installed, so that it need not be hashed again.
	sourceFile = "source.json"
	// abandonedAfter is the age at which an unfinished copy is taken for a crashed agent's.
	abandonedAfter = time.Hour
)

type sourceDocument struct {
	Version  int    `json:"version"`
	Identity string `json:"identity"`
	Name     string `json:"name"`
}

// InstallBinary returns the path of a copy of the running program, named after its content. It is
// cheap when the copy is there, so call it before each submission: sites purge old files.
func (d Dir) InstallBinary() (path string, err error) {
	self, err := proc.Executable()
	if err != nil {
		return "", err
	}
	program, err := os.Open(self)
	if err != nil {
		return "", err
	}
	defer program.Close()
	info, err := program.Stat()
	if err != nil {
		return "", err
	}
	if err := d.makeFolders(binFolder); err != nil {
		return "", err
	}
	name, err := d.binaryName(program, info)
	if err != nil {
		return "", err
	}
	err = d.within(binFolder, func(folder *os.Root) error {
		if there, err := folder.Stat(name); err == nil && there.Size() == info.Size() && there.Mode()&0o100 != 0 {
			return nil
		}
		return replace(folder, name, 0o700, program)
	})
	if err != nil {
		return "", fmt.Errorf("copying this program to the shared folder: %w", err)
	}
	return filepath.Join(d.path(binFolder), name), nil
}

func (d Dir) binaryName(program *os.File, info fs.FileInfo) (string, error) {
	host, _ := os.Hostname()
	stat := info.Sys().(*syscall.Stat_t)
	identity := fmt.Sprint(host, " ", stat.Dev, stat.Ino, info.Size(), info.ModTime().UnixNano())
	memo := filepath.Join(binFolder, sourceFile)
	if last, err := readJSON[sourceDocument](d, memo, maxSmallFile); err == nil && last.Identity == identity {
		return last.Name, nil
	}
	hash := sha256.New()
	if _, err := io.Copy(hash, io.NewSectionReader(program, 0, info.Size())); err != nil {
		return "", err
	}
	name := fmt.Sprintf("%s%x", binaryPrefix, hash.Sum(nil)[:10])
	_ = writeJSON(d, memo, sourceDocument{Version, identity, name}, maxSmallFile) // It only saves time.
	return name, nil
}

// PruneBinaries removes the copies whose paths are not given. Keep that of every job that has
// not ended: on NFS, a process dies when another host removes its program.
func (d Dir) PruneBinaries(keep ...string) error {
	return ignoreMissing(d.within(binFolder, func(folder *os.Root) error {
		entries, err := fs.ReadDir(folder.FS(), ".")
		errs := []error{err}
		for _, entry := range entries {
			kept := slices.ContainsFunc(keep, func(path string) bool { return filepath.Base(path) == entry.Name() })
			if strings.HasPrefix(entry.Name(), binaryPrefix) && !kept || isAbandonedCopy(entry) {
				errs = append(errs, ignoreMissing(folder.Remove(entry.Name())))
			}
		}
		return errors.Join(errs...)
	}))
}

func isAbandonedCopy(entry fs.DirEntry) bool {
	if !strings.HasPrefix(entry.Name(), "."+binaryPrefix) {
		return false
	}
	info, err := entry.Info()
	return err == nil && time.Since(info.ModTime()) > abandonedAfter
}
