package vm

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// startTPM runs a software TPM, and returns the socket for QEMU.
func startTPM(t *testing.T, dir string) string {
	t.Helper()
	socket := filepath.Join(dir, "tpm")
	cmd := exec.Command("swtpm", "socket", "--tpm2", "--tpmstate", "dir="+dir, "--ctrl", "type=unixio,path="+socket)
	tpm, err := child.Start(cmd, filepath.Join(dir, "tpm.log"))
	expect.NoError(t, err)
	t.Cleanup(tpm.Kill)

	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	expect.NoError(t, tpm.Await(ctx, func(context.Context) error {
		_, err := os.Stat(socket)
		return err
	}))
	return socket
}

// setUplink plugs in the cable to the cluster, or pulls it. That lasts through a reboot.
func (g *guest) setUplink(t *testing.T, up bool) {
	t.Helper()
	g.tellQEMU(t, fmt.Sprintf(`{"execute": "set_link", "arguments": {"name": "uplink", "up": %t}}`, up))
}

// cutPower restarts the machine at once. What the kernel has not written to the disk is lost.
func (g *guest) cutPower(t *testing.T) {
	t.Helper()
	g.tellQEMU(t, `{"execute": "system_reset"}`)
	g.hangUp(t)
}

// tellQEMU runs a command of the QEMU Machine Protocol.
func (g *guest) tellQEMU(t *testing.T, command string) {
	t.Helper()
	conn, err := net.Dial("unix", g.monitor)
	expect.NoError(t, err)
	defer conn.Close()
	expect.NoError(t, conn.SetDeadline(time.Now().Add(expect.Patience)))

	messages := json.NewDecoder(conn)
	for _, request := range []string{`{"execute": "qmp_capabilities"}`, command} {
		_, err := fmt.Fprintln(conn, request)
		expect.NoError(t, err)
		// A greeting and events come between the answers.
		var answer struct{ Return, Error json.RawMessage }
		for answer.Return == nil {
			expect.NoError(t, messages.Decode(&answer))
			if answer.Error != nil {
				t.Fatalf("%s: %s", request, answer.Error)
			}
		}
	}
}
