package volume

import (
	"io/fs"
	"os"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	folderMode        fs.FileMode = 0o755
	privateFolderMode fs.FileMode = 0o700
	privateFileMode   fs.FileMode = 0o600
	groupReadable     fs.FileMode = 0o440
)

// Owner says whom a volume's files belong to. The zero value leaves them the writer's.
type Owner struct {
	// UID owns the files in the writer's stead. Folders stay the writer's, so that
	// the pod can neither add nor remove a file.
	UID *int64
	// FSGroup is the group of every file and folder, and may read them all.
	FSGroup *int64
	// TokenUID owns the service-account tokens, whatever UID says. With it or with
	// FSGroup, others cannot read them.
	TokenUID *int64
}

// access is the ownership and mode of a file or a folder.
type access struct {
	uid, gid int
	mode     fs.FileMode
}

func (o Owner) folderAccess() access {
	a := access{uid: os.Geteuid(), gid: os.Getegid(), mode: fs.ModeDir | folderMode}
	if o.FSGroup != nil {
		a.gid = int(*o.FSGroup)
		a.mode |= fs.ModeSetgid
	}
	return a
}

func (o Owner) fileAccess(file provider.File) access {
	a := access{uid: os.Geteuid(), gid: os.Getegid(), mode: file.Mode.Perm()}
	if o.UID != nil {
		a.uid = int(*o.UID)
	}
	if file.Token && o.TokenUID != nil {
		a.uid = int(*o.TokenUID)
	}
	if file.Token && (o.TokenUID != nil || o.FSGroup != nil) {
		a.mode = privateFileMode
	}
	if o.FSGroup != nil {
		a.gid = int(*o.FSGroup)
		a.mode |= groupReadable
	}
	return a
}

func accessOf(info fs.FileInfo) access {
	stat := info.Sys().(*syscall.Stat_t)
	return access{uid: int(stat.Uid), gid: int(stat.Gid), mode: info.Mode()}
}

// apply changes only what differs, since a watcher hears of every change.
func (a access) apply(root *os.Root, name string) error {
	info, err := root.Lstat(name)
	if err != nil {
		return err
	}
	has := accessOf(info)
	if has == a {
		return nil
	}
	if has.uid != a.uid || has.gid != a.gid {
		if err := root.Lchown(name, a.uid, a.gid); err != nil {
			return err
		}
	}
	return root.Chmod(name, a.mode)
}
