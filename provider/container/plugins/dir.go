// Package plugins keeps the kubelet's folder, in which CSI drivers, device plugins and
// their exporters find the node. It speaks the registration protocol, and serves sockets.
package plugins

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

const (
	registryFolder = "plugins_registry"
	// kubeletSocket is what a kubelet listens on, for device plugins and for their exporters.
	kubeletSocket = "kubelet.sock"
	folderMode    = 0o750
)

var errKubelet = errors.New("a kubelet has it")

func socketFolders() []string { return []string{registryFolder, "device-plugins", "pod-resources"} }

// folders must exist before any plugin does, as manifests mount them with the type Directory.
func folders() []string { return append(socketFolders(), "plugins", "pods") }

// Dir is the kubelet's folder. It belongs to one node: two would both hand out its devices.
type Dir struct {
	path    string
	log     *slog.Logger
	lock    *os.File
	problem error

	mu sync.Mutex
	// servers holds, by the path of each of the node's own sockets, what makes it listen anew.
	servers map[string]context.CancelFunc
}

// Open claims the folder. A node that cannot have it still runs every pod that needs no plugin.
func Open(path string, log *slog.Logger) *Dir {
	d := &Dir{path: path, log: log, servers: map[string]context.CancelFunc{}}
	if err := d.claim(); err != nil {
		d.Close()
		d.problem = fmt.Errorf("this node has no CSI drivers or device plugins, as it cannot use %s: %w; "+
			"set VKUBELET_KUBELET_DIR to a folder of its own", path, err)
		log.Warn("plugins cannot register", "error", d.problem)
	}
	return d
}

func (d *Dir) claim() (err error) {
	if !filepath.IsAbs(d.path) {
		return errors.New("that is not an absolute path")
	}
	if err := os.MkdirAll(d.path, folderMode); err != nil {
		return err
	}
	if d.lock, err = os.Open(d.path); err != nil {
		return err
	}
	if err := syscall.Flock(int(d.lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); errors.Is(err, syscall.EWOULDBLOCK) {
		return errors.New("another agent has it")
	} else if err != nil {
		return err
	}
	// A kubelet takes no lock.
	if slices.ContainsFunc(socketFolders(), func(folder string) bool { return d.answers(folder, kubeletSocket) }) {
		return errKubelet
	}
	return d.makeFolders()
}

func (d *Dir) makeFolders() (err error) {
	for _, name := range folders() {
		err = errors.Join(err, os.MkdirAll(d.Path(name), folderMode))
	}
	return err
}

func (d *Dir) answers(folder, socket string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	conn, err := unixsocket.Dial(ctx, d.Path(folder), socket)
	if err == nil {
		_ = conn.Close() // nothing was written
	}
	return err == nil
}

// Problem says why the folder is not this node's, if so. Watch and Serve then do nothing.
func (d *Dir) Problem() error { return d.problem }

func (d *Dir) claimed() bool { return d.problem == nil }

// Path returns a path inside the folder.
func (d *Dir) Path(elem ...string) string { return filepath.Join(d.path, filepath.Join(elem...)) }

// Close gives up the claim.
func (d *Dir) Close() {
	if d.lock != nil {
		_ = d.lock.Close() // it was only read
	}
}

// Reset removes dead sockets, and then the folders that are empty. The rest is the drivers', and may be data.
func (d *Dir) Reset() error {
	if !d.claimed() {
		return nil
	}
	var errs []error
	for _, folder := range socketFolders() {
		entries, _ := os.ReadDir(d.Path(folder)) // an earlier reset may have removed it
		for _, entry := range entries {
			if entry.Type() == fs.ModeSocket && !d.answers(folder, entry.Name()) {
				errs = append(errs, os.Remove(d.Path(folder, entry.Name())))
			}
		}
	}
	for _, folder := range append(folders(), ".") {
		_ = syscall.Rmdir(d.Path(folder)) // one that is in use stays
	}
	return errors.Join(errs...)
}
