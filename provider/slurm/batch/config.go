package batch

import (
	"context"
	"errors"
	"regexp"
	"time"
)

// KillWait returns the site's time between the SIGTERM and the SIGKILL with which Slurm ends a job.
func (c *Client) KillWait(ctx context.Context) (time.Duration, error) {
	output, err := c.run(ctx, commandTimeout, "", "scontrol", "show", "config")
	if err != nil {
		return 0, err
	}
	found := regexp.MustCompile(`(?m)^KillWait\s*= (\d+) sec`).FindStringSubmatch(output)
	if found == nil {
		return 0, errors.New("scontrol shows no KillWait")
	}
	return time.ParseDuration(found[1] + "s")
}
