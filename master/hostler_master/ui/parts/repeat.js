// Polling. The page never holds a stream open, as a browser's tabs share six connections to a host.

/**
 * Runs `work` every `seconds` until `signal` aborts, one run at a time, and only while the tab is visible.
 * Returns a function that brings the next run forward.
 */
export function repeat(signal, seconds, work) {
  let isDue = false;
  let wake = () => {};
  const runSoon = () => {
    isDue = true;
    wake();
  };
  document.addEventListener("visibilitychange", runSoon, { signal });
  (async () => {
    while (!signal.aborted) {
      isDue = false;
      if (!document.hidden) await work().catch(reportError);
      if (isDue) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, seconds * 1000);
      });
    }
  })();
  return runSoon;
}
