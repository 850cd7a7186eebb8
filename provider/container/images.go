//go:build linux

package container

import (
	"context"
	"io"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

var _ provider.ImageStore = (*node)(nil)

// Images implements provider.ImageStore.
func (n *node) Images(context.Context) ([]provider.Image, error) {
	return n.runtime.images.Images(n.imageUsers()), nil
}

// ImportImages implements provider.ImageStore.
func (n *node) ImportImages(ctx context.Context, archive io.Reader, options provider.ImportOptions) ([]provider.Image, error) {
	images, err := n.runtime.images.Import(ctx, archive, options)
	if err == nil {
		n.RetryPulls()
	}
	return images, err
}

// RemoveImage implements provider.ImageStore.
func (n *node) RemoveImage(_ context.Context, nameOrID string) (provider.RemovedImage, error) {
	return n.runtime.images.Remove(nameOrID, n.imageUsers())
}

func (n *node) imageUsers() (users []image.User) {
	for _, active := range n.Active() {
		user := image.User{Pod: active.Pod.Namespace + "/" + active.Pod.Name, Images: append(n.runtime.volumeImages(active.Pod), active.ImageIDs...)}
		for _, ctr := range supervisor.PodContainers(active.Pod) {
			user.Images = append(user.Images, ctr.Image)
		}
		users = append(users, user)
	}
	return users
}
