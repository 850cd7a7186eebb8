package harness

import (
	"context"
	"fmt"
	"regexp"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

// AwaitSamples waits until a page of the kubelet API has a whole line for each regular expression, and returns it.
func (n *Node) AwaitSamples(path string, lines ...string) (page string) {
	n.T.Helper()
	expect.Eventually(n.T, "the samples at "+path, func(context.Context) error {
		page = n.Fetch(path)
		for _, line := range lines {
			if !regexp.MustCompile("(?m)^" + line + "$").MatchString(page) {
				return fmt.Errorf("no line matches %s:\n%s", line, regexp.MustCompile(`(?m)^(#|go_|.*_bucket\{).*\n`).ReplaceAllString(page, ""))
			}
		}
		return nil
	})
	return page
}
