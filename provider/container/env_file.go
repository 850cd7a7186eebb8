//go:build linux

package container

import (
	"context"
	"os"
	"path/filepath"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/envfile"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// readEnvFile is an envfile.Read. It has a deadline, as a privileged container can mount anything in its emptyDir.
func (b *specBuilder) readEnvFile(ctx context.Context, volume, path string) ([]byte, error) {
	root := filepath.Join(b.dirs.emptyDirs(), volume)
	var data []byte
	if err := b.runtime.mountCalls.Run(ctx, root, mount.VolumeTimeout, func(context.Context, func()) (err error) {
		data, err = readEnvFileIn(root, path)
		return err
	}); err != nil {
		return nil, err
	}
	return data, nil
}

// readEnvFileIn resolves links as if root were "/", as the kubelet does. It looks before it opens: a
// container may make device nodes, and merely opening some of those acts on the host.
func readEnvFileIn(root, path string) ([]byte, error) {
	handle, err := pathrs.OpenInRoot(root, path)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return nil, err
	}
	if err := envfile.CheckRegular(info); err != nil {
		return nil, err
	}
	// A lease that the pod holds would block the open.
	file, err := os.OpenFile(mount.DescriptorPath(handle.Fd()), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return envfile.ReadAll(file)
}
