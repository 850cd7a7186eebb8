//go:build linux

package csidriver

import (
	"context"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Method is a kind of call.
type Method string

// The calls that are recorded.
const (
	Registered Method = "NotifyRegistrationStatus"
	Attach     Method = "ControllerPublishVolume"
	Stage      Method = "NodeStageVolume"
	Publish    Method = "NodePublishVolume"
	Expand     Method = "NodeExpandVolume"
	Unpublish  Method = "NodeUnpublishVolume"
	Unstage    Method = "NodeUnstageVolume"
	Detach     Method = "ControllerUnpublishVolume"
)

// Call has what its method takes of these.
type Call struct {
	Method                  Method
	Volume                  string
	StagingPath, TargetPath string
	Capability              *csi.VolumeCapability
	ReadOnly                bool
	Size                    int64

	PublishContext, VolumeContext, Secrets map[string]string
}

// Calls returns the calls of these methods so far, or all, in the order in which they began.
func (d *Driver) Calls(methods ...Method) []Call {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(d.calls), func(call Call) bool { return len(methods) > 0 && !slices.Contains(methods, call.Method) })
}

// Violations describes each call that broke a rule, and was refused for it.
func (d *Driver) Violations() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.violations)
}

// Hang has the method's calls do their work and then withhold their answer, until Heal.
func (d *Driver) Hang(method Method) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.hangs[method] == nil {
		d.hangs[method] = make(chan struct{})
	}
}

// Fail has the method's calls do nothing but return err, until Heal.
func (d *Driver) Fail(method Method, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failures[method] = err
}

// Heal undoes Hang and Fail.
func (d *Driver) Heal() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, hang := range d.hangs {
		close(hang)
	}
	clear(d.hangs)
	clear(d.failures)
}

// handle records a call, checks it, and does its work.
func (d *Driver) handle(ctx context.Context, call Call, work func() error) error {
	hang, err := d.begin(ctx, &call, work)
	if hang != nil {
		select {
		case <-hang:
		case <-ctx.Done():
			err = status.FromContextError(ctx.Err()).Err()
		}
	}
	d.Log.Info("call", "method", call.Method, "volume", call.Volume, "error", err)

	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.inFlight, &call)
	if err == nil {
		d.volumes[call.Volume].succeeded(call)
	}
	return err
}

// begin holds the lock during the work, so that the work is done once Calls shows the call.
func (d *Driver) begin(ctx context.Context, call *Call, work func() error) (hang <-chan struct{}, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, *call)
	if d.volumes[call.Volume] == nil {
		d.volumes[call.Volume] = &volume{targets: map[string]bool{}}
	}
	if err := d.check(*call); err != nil {
		violation := fmt.Sprintf("%s of volume %q: %v", call.Method, call.Volume, err)
		d.violations = append(d.violations, violation)
		return nil, status.Error(codes.FailedPrecondition, violation)
	}
	if err := d.failures[call.Method]; err != nil {
		return nil, err
	}
	d.inFlight[call] = ctx
	d.volumes[call.Volume].began(*call)
	if err := work(); err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	return d.hangs[call.Method], nil
}
