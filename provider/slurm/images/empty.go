package images

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// WriteEmpty makes an image of no layers in dir, in the format of those that are pulled. dir must not be a Cache's.
func WriteEmpty(ctx context.Context, dir string) (*spool.Image, error) {
	const name = "empty"
	file, err := os.OpenFile(filepath.Join(dir, name+fileSuffix), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	_, err = convert(ctx, registry.Download{Image: &registry.Description{}}, 0, file)
	if err = errors.Join(err, file.Close()); err != nil {
		return nil, err
	}
	return &spool.Image{Name: name, ID: name, File: file.Name()}, nil
}
