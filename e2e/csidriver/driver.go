//go:build linux

package csidriver

import (
	"cmp"
	"context"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

// Options describe a driver. The first four are required.
type Options struct {
	Name, NodeID string
	KubeletDir   string
	// DataDir has a folder for each persistent volume.
	DataDir string

	Topology   map[string]string
	MaxVolumes int64
	// Attaches has the driver refuse a volume until Attach has been called.
	Attaches bool
	// NoStaging leaves out the capability STAGE_UNSTAGE_VOLUME, and MountGroup adds VOLUME_MOUNT_GROUP.
	NoStaging, MountGroup bool
	Log                   *slog.Logger
}

// Driver keeps its record across Stop and Start. What is mounted, it asks the kernel.
type Driver struct {
	Options

	// serving guards servers, and is held while they start and stop.
	serving sync.Mutex
	servers []*grpc.Server

	mu         sync.Mutex
	calls      []Call
	violations []string
	inFlight   map[*Call]context.Context
	volumes    map[string]*volume
	hangs      map[Method]chan struct{}
	failures   map[Method]error
}

// New returns a driver that has yet to start.
func New(opts Options) *Driver {
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	return &Driver{
		Options: opts, inFlight: map[*Call]context.Context{}, volumes: map[string]*volume{},
		hangs: map[Method]chan struct{}{}, failures: map[Method]error{},
	}
}

// Data is the folder with a persistent volume's files.
func (d *Driver) Data(handle string) string { return filepath.Join(d.DataDir, url.PathEscape(handle)) }

func (d *Driver) endpoint() string { return filepath.Join(d.KubeletDir, "plugins", d.Name, "csi.sock") }

func (d *Driver) registrationSocket() string {
	return filepath.Join(d.KubeletDir, "plugins_registry", d.Name+"-reg.sock")
}

// Start serves the driver's socket and then its registration's, unless it does already.
func (d *Driver) Start() error {
	d.serving.Lock()
	defer d.serving.Unlock()
	if d.servers != nil {
		return nil
	}
	err := d.serve(d.endpoint(), func(server *grpc.Server) {
		csi.RegisterIdentityServer(server, identity{name: d.Name})
		csi.RegisterNodeServer(server, nodeService{driver: d})
	})
	if err != nil {
		return err
	}
	return d.serve(d.registrationSocket(), func(server *grpc.Server) { registerapi.RegisterRegistrationServer(server, registration{driver: d}) })
}

func (d *Driver) serve(socket string, register func(*grpc.Server)) error {
	dir, name := filepath.Split(socket)
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	listener, err := unixsocket.Listen(dir, name)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	register(server)
	d.servers = append(d.servers, server)
	go func() { _ = server.Serve(listener) }() // It ends with Stop.
	return nil
}

// Stop breaks off the calls under way and removes the sockets. The mounts stay.
func (d *Driver) Stop() {
	d.serving.Lock()
	defer d.serving.Unlock()
	for _, server := range d.servers {
		server.Stop()
	}
	d.servers = nil
	// They may be gone.
	_ = os.Remove(d.registrationSocket())
	_ = os.Remove(d.endpoint())
}

type registration struct {
	registerapi.UnimplementedRegistrationServer
	driver *Driver
}

func (r registration) GetInfo(context.Context, *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	return &registerapi.PluginInfo{Type: registerapi.CSIPlugin, Name: r.driver.Name, Endpoint: r.driver.endpoint(), SupportedVersions: []string{"1.0.0"}}, nil
}

func (r registration) NotifyRegistrationStatus(_ context.Context, status *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	r.driver.Log.Info("registration answered", "registered", status.GetPluginRegistered(), "error", status.GetError())
	if status.GetPluginRegistered() {
		r.driver.mu.Lock()
		defer r.driver.mu.Unlock()
		r.driver.calls = append(r.driver.calls, Call{Method: Registered})
	}
	return &registerapi.RegistrationStatusResponse{}, nil
}

type identity struct {
	csi.UnimplementedIdentityServer
	name string
}

func (i identity) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: i.name, VendorVersion: "1"}, nil
}

func (identity) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (identity) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}
