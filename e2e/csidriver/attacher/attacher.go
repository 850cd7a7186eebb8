// Package attacher does for a test's CSI driver what external-attacher does for a real one.
package attacher

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/kube"
)

const (
	finalizer   = "example.com/attacher"
	retryPeriod = 200 * time.Millisecond
)

// Driver is the controller service of a CSI driver.
type Driver interface {
	Attach(ctx context.Context, handle, nodeID string) (publishContext map[string]string, err error)
	Detach(ctx context.Context, handle string) error
}

// Attacher serves the VolumeAttachments of one driver.
type Attacher struct {
	Client kubernetes.Interface
	Name   string
	Driver Driver
}

// Run returns when ctx ends.
func (a Attacher) Run(ctx context.Context) {
	for ctx.Err() == nil {
		if a.syncAndWait(ctx) != nil {
			select {
			case <-ctx.Done():
			case <-time.After(retryPeriod):
			}
		}
	}
}

// syncAndWait brings every attachment up to date, and then waits for any to change.
func (a Attacher) syncAndWait(ctx context.Context) error {
	client := a.Client.StorageV1().VolumeAttachments()
	list, err := client.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, attachment := range list.Items {
		if attachment.Spec.Attacher == a.Name {
			err = errors.Join(err, a.sync(ctx, &attachment))
		}
	}
	if err != nil {
		return err
	}
	changes, err := client.Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	if err != nil {
		return err
	}
	defer changes.Stop()
	<-changes.ResultChan()
	return nil
}

func (a Attacher) sync(ctx context.Context, attachment *storagev1.VolumeAttachment) error {
	if attachment.DeletionTimestamp == nil && attachment.Status.Attached {
		return nil
	}
	client := a.Client.StorageV1().VolumeAttachments()
	volume, err := a.Client.CoreV1().PersistentVolumes().Get(ctx, *attachment.Spec.Source.PersistentVolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if volume, err = kube.MigrateVolume(volume); err != nil {
		return err
	}
	handle := volume.Spec.CSI.VolumeHandle
	if attachment.DeletionTimestamp != nil {
		if err := a.Driver.Detach(ctx, handle); err != nil {
			return err
		}
		attachment.Finalizers = nil
		_, err := client.Update(ctx, attachment, metav1.UpdateOptions{})
		return err
	}

	if !slices.Contains(attachment.Finalizers, finalizer) {
		attachment.Finalizers = append(attachment.Finalizers, finalizer)
		if attachment, err = client.Update(ctx, attachment, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	publishContext, failure := a.attach(ctx, handle, attachment.Spec.NodeName)
	attachment.Status = storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: publishContext}
	if failure != nil {
		attachment.Status = storagev1.VolumeAttachmentStatus{AttachError: &storagev1.VolumeError{Message: failure.Error()}}
	}
	_, err = client.UpdateStatus(ctx, attachment, metav1.UpdateOptions{})
	return errors.Join(failure, err)
}

// attach finds the driver's name for the node where external-attacher does.
func (a Attacher) attach(ctx context.Context, handle, nodeName string) (map[string]string, error) {
	node, err := a.Client.StorageV1().CSINodes().Get(ctx, nodeName, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	for _, driver := range node.Spec.Drivers {
		if driver.Name == a.Name {
			return a.Driver.Attach(ctx, handle, driver.NodeID)
		}
	}
	return nil, fmt.Errorf("CSINode %s does not list driver %s", nodeName, a.Name)
}
