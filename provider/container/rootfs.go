//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// mountImage gives a run its root file system. The pull policy holds unless the node is offline.
func (r *ociRuntime) mountImage(ctx context.Context, request supervisor.Request) (*image.Rootfs, error) {
	if request.Repeat != nil {
		// The tag may have moved, and the last run's environment suits only its own image.
		return r.mountWanted(ctx, request, earlierImage(request.Repeat.ImageID))
	}
	wanted := registry.Request{Name: request.Spec.Image, Policy: request.Spec.ImagePullPolicy}
	if request.Inputs.LastKnown() {
		if rootfs := r.mountLastImage(ctx, request); rootfs != nil {
			return rootfs, nil
		}
		if wanted.Policy == v1.PullAlways {
			wanted.Policy = v1.PullIfNotPresent
		}
	}
	rootfs, err := r.mountWanted(ctx, request, wanted)
	// A static pod has no last known inputs, and must come back after a reboot all the same.
	if err != nil && podspec.IsStatic(request.Pod) && r.isOffline() {
		if rootfs := r.mountLastImage(ctx, request); rootfs != nil {
			return rootfs, nil
		}
	}
	return rootfs, err
}

// earlierImage asks for an image that the pod has run, and so needs no pull secret for.
func earlierImage(id string) registry.Request {
	return registry.Request{Name: id, Policy: v1.PullNever, Authorized: true}
}

// mountLastImage returns nil if the pod has not run the container's image, or that is gone.
func (r *ociRuntime) mountLastImage(ctx context.Context, request supervisor.Request) *image.Rootfs {
	if request.LastImageID == "" {
		return nil
	}
	rootfs, err := r.images.Mount(ctx, request.ID, earlierImage(request.LastImageID))
	if err != nil {
		return nil
	}
	r.host.Observer.Event(provider.Event{
		Pod: request.Pod, Container: request.Spec.Name, Reason: "Pulled",
		Message: fmt.Sprintf("Container image %q already present on machine; the node is offline, so it is that of the last run", request.Spec.Image),
	})
	return rootfs
}

func (r *ociRuntime) mountWanted(ctx context.Context, request supervisor.Request, wanted registry.Request) (*image.Rootfs, error) {
	wanted.Critical = podspec.IsCritical(request.Pod)
	wanted.Event = func(warning bool, reason, message string) {
		r.host.Observer.Event(provider.Event{Pod: request.Pod, Container: request.Spec.Name, Warning: warning, Reason: reason, Message: message})
	}
	var lacksSecrets bool
	if request.Inputs != nil {
		wanted.Secrets = func(ctx context.Context) []*v1.Secret {
			secrets := request.Inputs.PullSecrets(ctx)
			lacksSecrets = slices.ContainsFunc(request.Pod.Spec.ImagePullSecrets, func(ref v1.LocalObjectReference) bool {
				return ref.Name != "" && !slices.ContainsFunc(secrets, func(secret *v1.Secret) bool { return secret.Name == ref.Name })
			})
			return secrets
		}
	}
	rootfs, err := r.images.Mount(ctx, request.ID, wanted)
	if failure, ok := errors.AsType[*registry.Error](err); ok {
		if lacksSecrets {
			err = fmt.Errorf("%w; %w every image pull secret", err, provider.ErrUnread)
		}
		return nil, &supervisor.WaitError{Reason: failure.Reason, Err: err, EventRecorded: true}
	}
	return rootfs, err
}
