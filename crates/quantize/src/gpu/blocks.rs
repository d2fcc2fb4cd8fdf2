//! The launches for a call's rotated and exact tensors, which all share them.

use ptx_jit::{Arg, args};

use super::arguments::{Context, Inputs, Residuals, Table};
use super::call::{Call, Values};
use super::modules::Source;
use super::plan::{self, LONGEST_RUN, WARP, Work};
use crate::{Layout, Result};

/// Warps in a thread block of the block kernels.
const WARPS: usize = 4;

impl Call<'_> {
    pub(super) fn encode_blocks(
        self,
        (layout, context): (&Layout, Context),
        values: Values<'_>,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        // With a residual the kernel is limited by memory bandwidth. Giving a warp several blocks
        // then saves nothing, and leaves fewer warps to hide the memory's latency.
        let (name, run) = if residuals.is_some() {
            ("encode_blocks_residual", 1)
        } else {
            ("encode_blocks", LONGEST_RUN)
        };
        let (table, _entries) = self.table(layout, values, Work::blocks(layout, run))?;
        let args = args![
            Arg::value(&table),
            values.base(),
            Arg::value(&residuals),
            Arg::value(&context),
            packed
        ];
        self.launch_warps(Source::BlockEncode, name, &table, args)
    }

    pub(super) fn decode_blocks(
        self,
        layout: &Layout,
        inputs: Inputs,
        values: Values<'_>,
    ) -> Result<()> {
        let work = Work::blocks(layout, plan::decode_run(self.element.size()));
        let (table, _entries) = self.table(layout, values, work)?;
        let args = args![Arg::value(&table), Arg::value(&inputs), values.base()];
        if let Some(team) = plan::Team::new(layout, inputs.count, self.gpu.shared_limit) {
            let config = plan::grid(table.workers as usize, team.threads, team.shared_bytes)?;
            return self.launch(Source::BlockDecode, "sum_blocks_in_teams", config, args);
        }
        let name = if inputs.table_stride > 0 {
            "sum_blocks_with_own_tables"
        } else if inputs.count > 1 || inputs.accumulate != 0 {
            "sum_blocks"
        } else {
            "decode_blocks"
        };
        self.launch_warps(Source::BlockDecode, name, &table, args)
    }

    pub(super) fn recode_blocks(
        self,
        from: &Layout,
        inputs: Inputs,
        to @ (layout, context): (&Layout, Context),
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        let needs_team = plan::Team::new(from, inputs.count, self.gpu.shared_limit).is_some();
        if needs_team || inputs.table_stride > 0 {
            let bytes = from.len() * self.element.size();
            return self.gpu.cache.with_scratch(self.stream, bytes, |sum| {
                self.decode_blocks(from, inputs, self.flat(sum))?;
                self.encode_blocks(to, self.flat(sum), residuals, packed)
            });
        }
        let work = Work::blocks(from, plan::decode_run(self.element.size()));
        let (old, _old_entries) = self.table(from, self.flat(0), work)?;
        let (new, _new_entries) = self.table(layout, self.flat(0), work)?;
        let name = if residuals.is_some() {
            "recode_blocks_residual"
        } else {
            "recode_blocks"
        };
        let args = args![
            Arg::value(&old),
            Arg::value(&inputs),
            Arg::value(&new),
            Arg::value(&residuals),
            Arg::value(&context),
            packed
        ];
        self.launch_warps(Source::BlockRecode, name, &old, args)
    }

    fn launch_warps<'a>(
        self,
        source: Source,
        name: &str,
        table: &Table,
        args: impl AsMut<[Arg<'a>]>,
    ) -> Result<()> {
        match (table.workers as usize).div_ceil(WARPS) {
            0 => Ok(()),
            blocks => self.launch(source, name, plan::grid(blocks, WARPS * WARP, 0)?, args),
        }
    }
}
