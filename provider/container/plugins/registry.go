package plugins

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"google.golang.org/grpc"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// callTimeout bounds each call of the registration protocol.
const callTimeout = 10 * time.Second

// Plugin is what a plugin says of itself.
type Plugin struct {
	Name string
	// Endpoint is the path of the socket with the plugin's own service.
	Endpoint string
	Versions []string
}

// Handler takes the plugins of one type.
type Handler interface {
	// Serve checks the plugin, calls registered, and then uses it until ctx ends, as when its socket
	// goes. An error from before that call is told to the plugin. Any return is followed by another
	// try. Calls overlap, for one name too while a plugin is rolled out.
	Serve(ctx context.Context, p Plugin, registered func()) error
}

// registration is the work on one socket in the registry.
type registration struct {
	socket fs.FileInfo
	cancel context.CancelFunc
}

// Watch hands each plugin that puts a socket in the registry to the handler of its type, until ctx ends.
func (d *Dir) Watch(ctx context.Context, handlers map[string]Handler) error {
	var running sync.WaitGroup
	defer running.Wait()
	known := map[string]registration{}
	follow := func(sockets map[string]fs.FileInfo) {
		for path, old := range known {
			// A new socket often has the old one's inode.
			if now, ok := sockets[path]; !ok || !os.SameFile(now, old.socket) || !now.ModTime().Equal(old.socket.ModTime()) {
				old.cancel()
				delete(known, path)
			}
		}
		for path, socket := range sockets {
			if _, ok := known[path]; !ok {
				ctx, cancel := context.WithCancel(ctx)
				known[path] = registration{socket, cancel}
				running.Go(func() { _ = d.keepTrying(ctx, path, func() error { return d.register(ctx, path, handlers) }) })
			}
		}
	}
	return d.keepTrying(ctx, d.Path(registryFolder), func() error { return d.watchSockets(ctx, follow) })
}

// watchSockets reports the sockets in the registry, at first and after each change.
func (d *Dir) watchSockets(ctx context.Context, report func(map[string]fs.FileInfo)) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	defer watcher.Close()
	for {
		if err := d.repair(watcher); err != nil {
			return err
		}
		sockets, err := findSockets(d.Path(registryFolder), watcher)
		if err != nil {
			return err
		}
		report(sockets)
		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Events:
		case <-watcher.Errors: // events were lost, which the next look makes up for
		}
	}
}

// repair brings back the folders and the node's sockets, which a clean-up meant for a former kubelet may delete.
func (d *Dir) repair(watcher *fsnotify.Watcher) error {
	err := errors.Join(d.makeFolders(), watcher.Add(d.path))
	for _, folder := range socketFolders() {
		err = errors.Join(err, watcher.Add(d.Path(folder)))
	}
	d.endDeletedServers()
	return err
}

// findSockets watches each folder before it reads it. Like the kubelet, it passes over hidden names.
func findSockets(root string, watcher *fsnotify.Watcher) (map[string]fs.FileInfo, error) {
	sockets := map[string]fs.FileInfo{}
	err := filepath.WalkDir(root+"/", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir():
			err = watcher.Add(path)
		case !strings.HasPrefix(entry.Name(), "."):
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				sockets[path] = info
			}
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
	return sockets, err
}

// register lasts for as long as the plugin is in use.
func (d *Dir) register(ctx context.Context, socket string, handlers map[string]Handler) error {
	conn, err := Dial(socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := registerapi.NewRegistrationClient(conn)
	call, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	info, err := client.GetInfo(call, &registerapi.InfoRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return fmt.Errorf("asking the plugin what it is: %w", err)
	}

	// The registrar of a CSI driver exits when it is told of a failure, and its pod then shows why.
	var once sync.Once
	notify := func(status *registerapi.RegistrationStatus) {
		once.Do(func() {
			call, cancel := context.WithTimeout(ctx, callTimeout)
			defer cancel()
			if _, err := client.NotifyRegistrationStatus(call, status); err != nil && status.PluginRegistered && ctx.Err() == nil {
				d.log.Warn("cannot tell a plugin that it is registered", "path", socket, "error", err)
			}
		})
	}
	if handler, ok := handlers[info.Type]; ok {
		plugin := Plugin{Name: info.Name, Endpoint: cmp.Or(info.Endpoint, socket), Versions: info.SupportedVersions}
		err = handler.Serve(ctx, plugin, func() {
			d.log.Info("plugin registered", "type", info.Type, "name", info.Name, "path", socket)
			notify(&registerapi.RegistrationStatus{PluginRegistered: true})
		})
	} else {
		err = fmt.Errorf("this node does not support plugins of type %q", info.Type)
	}
	if err != nil {
		notify(&registerapi.RegistrationStatus{Error: err.Error()})
		return fmt.Errorf("plugin %q: %w", info.Name, err)
	}
	return nil
}
