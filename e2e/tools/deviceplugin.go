package tools

import (
	"context"
	"io"
	"path/filepath"
)

// The go.mod file in generic-device-plugin/ pins the same version; a build checks that.
const devicePluginVersion = "v0.0.0-20260515115838-2cc50b05d4d2"

// InstallDevicePlugin is Install for squat/generic-device-plugin, and returns its path.
func InstallDevicePlugin(ctx context.Context, modules string, progress io.Writer) (string, error) {
	const name = "generic-device-plugin"
	dir, err := cacheDir()
	if err != nil {
		return "", err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	root, err := c.ensure(ctx, name+"-"+devicePluginVersion, func(ctx context.Context, dir string) error {
		return c.buildRival(ctx, dir, name, devicePluginVersion)
	})
	return filepath.Join(root, "bin", name), err
}
