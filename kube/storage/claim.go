package storage

import (
	"context"
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
)

// Claim implements provider.Storage.
func (c *Controller) Claim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
	claim, err := kube.Request(ctx, func(ctx context.Context) (*v1.PersistentVolumeClaim, error) {
		return c.opts.Client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	})
	if err != nil {
		return nil, fmt.Errorf("cannot read PVC %s/%s: %w", namespace, name, err)
	}
	return claim, nil
}

// resizePatch is a merge patch, in which null removes. An update would drop the fields of a newer API server, which a node may not.
type resizePatch struct {
	Metadata struct {
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	Status struct {
		Capacity   v1.ResourceList                             `json:"capacity"`
		Conditions []v1.PersistentVolumeClaimCondition         `json:"conditions"`
		Resizes    map[v1.ResourceName]*v1.ClaimResourceStatus `json:"allocatedResourceStatuses"`
	} `json:"status"`
}

// SetResizeStatus implements provider.Storage.
func (c *Controller) SetResizeStatus(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error) {
	var patch resizePatch
	patch.Metadata.ResourceVersion = claim.ResourceVersion
	patch.Status.Capacity, patch.Status.Conditions = claim.Status.Capacity, claim.Status.Conditions
	patch.Status.Resizes = map[v1.ResourceName]*v1.ClaimResourceStatus{v1.ResourceStorage: nil}
	if state, ok := claim.Status.AllocatedResourceStatuses[v1.ResourceStorage]; ok {
		patch.Status.Resizes[v1.ResourceStorage] = &state
	}
	body, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	written, err := kube.Request(ctx, func(ctx context.Context) (*v1.PersistentVolumeClaim, error) {
		return c.opts.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Patch(ctx, claim.Name, types.MergePatchType, body, metav1.PatchOptions{}, "status")
	})
	if err != nil {
		return nil, fmt.Errorf("cannot write the status of PVC %s/%s: %w", claim.Namespace, claim.Name, err)
	}
	return written, nil
}
