package spool

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

const (
	privateFolder = 0o700
	privateFile   = 0o600
)

// openOwn opens the Node's folder if it is the user's, and not a link to another of the user's folders.
func (d Dir) openOwn() (*os.Root, fs.FileInfo, error) {
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return nil, nil, err
	}
	opened, openedErr := root.Stat(".")
	named, namedErr := os.Lstat(string(d))
	if err = errors.Join(openedErr, namedErr); err == nil {
		err = checkOwner(string(d), opened)
	}
	if err == nil && !os.SameFile(opened, named) {
		err = fmt.Errorf("%s is not a folder, but a link", d)
	}
	if err != nil {
		return nil, nil, errors.Join(inFolder(root, err), root.Close())
	}
	return root, opened, nil
}

// open opens the Node's folder if nobody else can enter it, so that all below it is the user's work.
func (d Dir) open() (*os.Root, error) {
	root, info, err := d.openOwn()
	if err == nil && info.Mode().Perm() != privateFolder {
		return nil, errors.Join(fmt.Errorf("%s must be private, with the mode 0700, and has %#o", d, info.Mode().Perm()), root.Close())
	}
	return root, err
}

// makePrivate makes the Node's folder one that only the user can enter. Its mode also masks every entry
// of an inherited ACL. The setgid bit is kept, because sites charge quotas to the folder's group.
func (d Dir) makePrivate() error {
	if err := os.Mkdir(string(d), privateFolder); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	root, info, err := d.openOwn()
	if err != nil {
		return err
	}
	defer root.Close()
	if info.Mode().Perm() == privateFolder {
		return nil
	}
	return inFolder(root, root.Chmod(".", privateFolder|info.Mode()&fs.ModeSetgid))
}

// within calls do with a folder below the Node's, or with that itself for ".".
func (d Dir) within(name string, do func(*os.Root) error) error {
	node, err := d.open()
	if err != nil {
		return err
	}
	defer node.Close()
	revalidate(node, filepath.Dir(name))
	folder, err := node.OpenRoot(name)
	if err != nil {
		return inFolder(node, err)
	}
	defer folder.Close()
	// The Node's folder may have been open to others once.
	info, err := folder.Stat(".")
	if err == nil {
		err = checkOwner(folder.Name(), info)
	}
	if err == nil {
		err = do(folder)
	}
	return inFolder(folder, err)
}

// makeFolders makes what is missing below the Node's folder. Sites purge empty folders too.
func (d Dir) makeFolders(names ...string) error {
	return d.within(".", func(node *os.Root) error {
		for _, name := range names {
			if err := node.MkdirAll(name, privateFolder); err != nil {
				return err
			}
		}
		return nil
	})
}

// inFolder gives an error of os.Root, which has only a name, the whole path.
func inFolder(folder *os.Root, err error) error {
	if failed, ok := errors.AsType[*fs.PathError](err); ok && !filepath.IsAbs(failed.Path) {
		failed.Path = filepath.Join(folder.Name(), failed.Path)
	}
	return err
}

func checkOwner(path string, info fs.FileInfo) error {
	if uid := int(info.Sys().(*syscall.Stat_t).Uid); uid != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d, and this program runs as user %d", path, uid, os.Geteuid())
	}
	return nil
}
