//go:build linux

package csi

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

// maxMessage bounds what a driver's error adds to a status, an event or the log.
const maxMessage = 1024

// client is a connection for one operation. None is kept, since a driver may restart, even
// with other capabilities, and stay registered.
type client struct {
	spec.NodeClient
	endpoint     string
	conn         *grpc.ClientConn
	capabilities sets.Set[spec.NodeServiceCapability_RPC_Type]
}

// connect succeeds only if the driver answers. So a driver that is away causes no record that it would have to undo.
func (m *Manager) connect(ctx context.Context, name string) (*client, error) {
	d, err := m.findDriver(name)
	if err != nil {
		return nil, err
	}
	conn, err := plugins.Dial(d.endpoint)
	if err != nil {
		return nil, err
	}
	c := &client{NodeClient: spec.NewNodeClient(conn), endpoint: d.endpoint, conn: conn, capabilities: sets.New[spec.NodeServiceCapability_RPC_Type]()}
	ctx, cancel := context.WithTimeout(ctx, m.timing.call)
	defer cancel()
	answer, err := c.NodeGetCapabilities(ctx, &spec.NodeGetCapabilitiesRequest{})
	if err != nil {
		c.close()
		// The code is left behind, as it says nothing of a volume.
		return nil, fmt.Errorf("driver %s does not answer NodeGetCapabilities: %s", name, clean(err).Error())
	}
	for _, capability := range answer.GetCapabilities() {
		c.capabilities.Insert(capability.GetRpc().GetType())
	}
	return c, nil
}

func (c *client) close() { _ = c.conn.Close() } // no call is in flight

func (c *client) stages() bool {
	return c.capabilities.Has(spec.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME)
}

// call makes a call that changes a volume. No pod can cancel it.
func call[Request, Answer any](m *Manager, method func(context.Context, Request, ...grpc.CallOption) (Answer, error), request Request, secrets ...string) error {
	ctx, cancel := context.WithTimeout(m.driverCalls, m.timing.call)
	defer cancel()
	_, err := method(ctx, request)
	return clean(err, secrets...)
}

// clean shortens a driver's error, and takes out the secrets that it may quote.
func clean(err error, secrets ...string) error {
	if err == nil {
		return nil
	}
	var pairs []string
	// One may be the start of another.
	for _, secret := range slices.SortedFunc(slices.Values(secrets), func(a, b string) int { return cmp.Compare(len(b), len(a)) }) {
		if secret = strings.TrimSpace(secret); secret != "" {
			quoted := fmt.Sprintf("%q", secret)
			pairs = append(pairs, secret, "[withheld]", quoted[1:len(quoted)-1], "[withheld]")
		}
	}
	failure := status.Convert(err)
	return status.Errorf(failure.Code(), "%.*s", maxMessage, strings.NewReplacer(pairs...).Replace(failure.Message()))
}

// isFinal reports whether the driver has finished with a call that failed. After any other error it may yet mount.
func isFinal(err error) bool {
	switch status.Code(err) {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted:
		return false
	default:
		return true
	}
}
