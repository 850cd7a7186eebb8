package storage

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// explainTimeout is for the read that tells why a wait has run out.
const explainTimeout = 2 * time.Second

var (
	errNotInUse    = errors.New("volume has not been added to the list of VolumesInUse in the node's volume status")
	errNotAttached = errors.New("volume not attached according to node status")
)

// AwaitAttachment implements provider.Storage.
//
// The attach/detach controller takes a volume out of volumesAttached, and detaches it only if the
// Node then lacks it in volumesInUse. So it is safe to use once one version of the Node has it in both,
// unless that version is from before the provider last dropped it. Flush rules out that the write of
// such a drop is still to come, and reading the Node from the server that the watch has yet to show it.
func (c *Controller) AwaitAttachment(ctx context.Context, volume provider.CSIVolume) (map[string]string, error) {
	if err := c.opts.Node.Flush(ctx); err != nil {
		return nil, fmt.Errorf("%w: the API server has not taken that status", errNotInUse)
	}
	for first := true; ; first = false {
		node, changed := c.opts.Node.Watched()
		missing := checkListed(node, volume)
		if missing == nil {
			node, err := kube.Request(ctx, func(ctx context.Context) (*v1.Node, error) {
				return c.opts.Client.CoreV1().Nodes().Get(ctx, c.opts.NodeName, metav1.GetOptions{})
			})
			if err != nil {
				return nil, fmt.Errorf("cannot read the Node's attached volumes: %w", err)
			}
			if missing = checkListed(node, volume); missing == nil {
				return c.publishContext(ctx, volume)
			}
		}
		if first {
			c.wake.Notify() // The attacher needs the CSINode, which may have been deleted.
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, c.explain(ctx, volume, missing)
		}
	}
}

func checkListed(node *v1.Node, volume provider.CSIVolume) error {
	name := volume.UniqueName()
	switch {
	case node == nil || !slices.Contains(node.Status.VolumesInUse, name):
		return errNotInUse
	case !slices.ContainsFunc(node.Status.VolumesAttached, func(attached v1.AttachedVolume) bool { return attached.Name == name }):
		return errNotAttached
	}
	return nil
}

func (c *Controller) publishContext(ctx context.Context, volume provider.CSIVolume) (map[string]string, error) {
	attachment, err := kube.Request(ctx, func(ctx context.Context) (*storagev1.VolumeAttachment, error) { return c.attachment(ctx, volume) })
	if err != nil {
		return nil, fmt.Errorf("volume %s has GET error for volume attachment %s: %w", volume.Handle, c.attachmentName(volume), err)
	}
	if err := checkAttached(attachment, volume); err != nil {
		return nil, err
	}
	return attachment.Status.AttachmentMetadata, nil
}

// explain adds what the attachment says to what was missing when ctx ran out.
func (c *Controller) explain(ctx context.Context, volume provider.CSIVolume, missing error) error {
	if !errors.Is(missing, errNotAttached) || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return missing
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), explainTimeout)
	defer cancel()
	// A node is forbidden to read an attachment that does not exist, so an error tells nothing.
	if attachment, err := c.attachment(ctx, volume); err == nil {
		if err := checkAttached(attachment, volume); err != nil {
			return fmt.Errorf("%w: %w", missing, err)
		}
	}
	return missing
}

func (c *Controller) attachment(ctx context.Context, volume provider.CSIVolume) (*storagev1.VolumeAttachment, error) {
	return c.opts.Client.StorageV1().VolumeAttachments().Get(ctx, c.attachmentName(volume), metav1.GetOptions{})
}

// attachmentName is the one that the attach/detach controller gives.
func (c *Controller) attachmentName(volume provider.CSIVolume) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(volume.Handle+volume.Driver+c.opts.NodeName)))
}

func checkAttached(attachment *storagev1.VolumeAttachment, volume provider.CSIVolume) error {
	switch status := attachment.Status; {
	case attachment.DeletionTimestamp != nil:
		return errors.New("volume attachment is being deleted")
	case status.Attached:
		return nil
	case status.AttachError != nil:
		return errors.New(status.AttachError.Message)
	}
	return fmt.Errorf("volume %s is not attached for volume attachment %s", volume.Handle, attachment.Name)
}
