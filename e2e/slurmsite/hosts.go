package slurmsite

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

//go:embed furnish.sh
var furnishScript string

// furnish makes the login node, and the compute node's network.
func furnish(ctx context.Context) error {
	pinned, err := tools.InstallApptainer(ctx, apptainerPrefix, os.Stderr)
	if err != nil {
		return err
	}
	var users []string
	for _, user := range []Account{User(), Stranger()} {
		users = append(users, fmt.Sprintf("%s:%d", user.Name, user.UID))
	}
	cmd := exec.CommandContext(ctx, "sh", "-euc", furnishScript)
	cmd.Env = append(os.Environ(),
		"root="+root, "config="+configDir, "users="+strings.Join(users, " "),
		"apptainer="+pinned, "apptainer_prefix="+apptainerPrefix, "bridge="+machine.Link,
		"login="+LoginHost, "login_ip="+machine.IP, "compute="+ComputeHost, "compute_ip="+ComputeIP,
	)
	_, err = output(cmd)
	return err
}

func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, strings.TrimSpace(stderr.String()))
	}
	return strings.TrimSpace(string(stdout)), err
}
