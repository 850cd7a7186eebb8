package spool

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

const (
	privateFolder = 0o700
	privateFile   = 0o600
	// nobody is how root shows through a user namespace, or an NFS mount that maps no name to it.
	nobody = 65534
)

// makePrivate makes a folder that only the user can enter. Its mode also masks every entry of an
// inherited ACL. The setgid bit is kept, because sites charge quotas to the folder's group.
func makePrivate(path string) error {
	if err := os.Mkdir(path, privateFolder); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return fmt.Errorf("%s is not a folder", path)
	}
	if uid, _ := owner(info); uid != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d, and this program runs as user %d", path, uid, os.Geteuid())
	}
	if info.Mode().Perm() == privateFolder {
		return nil
	}
	if err := os.Chmod(path, privateFolder|info.Mode()&fs.ModeSetgid); err != nil {
		return err
	}
	if info, err = os.Lstat(path); err == nil && info.Mode().Perm() != privateFolder {
		return fmt.Errorf("%s cannot be made private: its file system keeps the mode %#o", path, info.Mode().Perm())
	}
	return err
}

// checkNotReplaceable fails if another user could rename something in the folder, or on the way to it.
func checkNotReplaceable(folder string) error {
	resolved, err := filepath.EvalSymlinks(folder)
	if err != nil {
		return err
	}
	if err := checkEachStep(folder); err != nil {
		return err
	}
	return checkEachStep(resolved)
}

func checkEachStep(folder string) error {
	const advice = "the programs that jobs run: choose a folder below which only you and root can rename"
	path := "/"
	for name := range strings.SplitSeq(folder, "/") {
		path = filepath.Join(path, name)
		info, err := os.Lstat(path)
		if err != nil {
			return err
		}
		uid, _ := owner(info)
		switch {
		case uid != os.Geteuid() && uid != 0 && uid != nobody:
			return fmt.Errorf("%s belongs to user %d, who could replace %s", path, uid, advice)
		case !info.IsDir():
		case info.Mode()&0o011 == 0:
			return nil // Nobody else can reach what is below.
		case othersCanRename(info):
			return fmt.Errorf("other users can write to %s, which lacks the sticky bit, and so could replace %s", path, advice)
		}
	}
	return nil
}

func othersCanRename(folder fs.FileInfo) bool {
	if folder.Mode()&fs.ModeSticky != 0 {
		return false
	}
	// Where each user has a group of the same number, the usual umask lets that group write.
	_, gid := owner(folder)
	ownGroup := gid == os.Getegid() && gid == os.Geteuid()
	return folder.Mode()&0o002 != 0 || folder.Mode()&0o020 != 0 && !ownGroup
}

func owner(info fs.FileInfo) (uid, gid int) {
	stat := info.Sys().(*syscall.Stat_t)
	return int(stat.Uid), int(stat.Gid)
}
